fn main() -> std::process::ExitCode {
    nodeboot_lab::cli::main()
}
