//! Keeping the process's memory use low.
//!
//! glibc gives threads heaps of their own, whose ends [`trim`] cannot return. And once a large block
//! has been freed, it lets each heap keep twice as much. So memory would grow with every burst.

/// glibc would make eight heaps for each core, and reserve 64 MiB for each. Under a limit on the
/// address space, that can leave none for a stack to grow into. Call it before any thread starts.
pub fn limit_heaps() {
    // SAFETY: it takes no pointers, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 4);
    }
}

/// Has all threads share one heap, and large blocks stay out of it. Call it before any thread starts.
pub fn keep_small() {
    // SAFETY: it takes no pointers, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
        // This is the default, but setting it stops glibc from raising it.
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 128 * 1024);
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
