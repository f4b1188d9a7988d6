fn main() -> std::process::ExitCode {
    // Errors would capture a backtrace that is never shown, and the release build cannot make one.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("RUST_LIB_BACKTRACE", "0") };
    nodeboot::main()
}
