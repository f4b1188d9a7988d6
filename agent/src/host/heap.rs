//! Keeping a long-lived process as small as what it holds.
//!
//! glibc gives threads heaps of their own, and each stays as large as it has ever been. Runs move
//! from thread to thread, so in time every heap would be as large as a run.

/// Has threads that start from now on use the heaps that exist.
pub fn share() {
    // SAFETY: it takes no pointers, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// Returns free pages to the kernel.
pub fn trim() {
    // SAFETY: it takes no pointers, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
