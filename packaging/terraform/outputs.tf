output "user_data" {
  description = "The user data, as text."
  value       = local.user_data

  precondition {
    condition     = var.config != "" || length(var.config_locations) > 0
    error_message = "Give config or config_locations."
  }
}
