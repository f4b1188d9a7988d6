//! Follows a program's system calls with ptrace, and acts right after one that changes something.
//!
//! It runs inside a guest. The program is the one that is released: it has no hook for faults.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::process::Run;

/// The calls that change something in systemd.
const METHODS: [&str; 5] = [
    "RestartUnit",
    "StartUnit",
    "StopUnit",
    "ResetFailedUnit",
    "Reload",
];
const TEMPORARY: &str = ".nodeboot-tmp-";

/// Prints the steps of `command`, and at the step `at` runs `script` with the process in `$1`.
/// Returns the command's exit code, as a shell would give it.
///
/// Threads race, so a step is named by what it does, and not by its place in the run.
pub fn trace(command: &[String], at: &str, script: &str) -> Result<i32> {
    let (program, arguments) = command.split_first().context("no command")?;
    let mut traced = Command::new(program);
    traced.args(arguments).stdout(std::io::stderr());
    // SAFETY: between fork and exec, this only makes one system call.
    unsafe { traced.pre_exec(|| Ok(ptrace::traceme()?)) };
    let process = Pid::from_raw(traced.spawn()?.id().try_into()?);
    waitpid(process, None)?;
    let options =
        Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_EXITKILL;
    ptrace::setoptions(process, options)?;
    let memory = File::open(format!("/proc/{process}/mem"))?;
    ptrace::syscall(process, None)?;

    let (mut under_way, mut counts) = (HashMap::new(), HashMap::<String, u32>::new());
    loop {
        let (thread, signal) = match waitpid(None, Some(WaitPidFlag::__WALL))? {
            WaitStatus::Exited(thread, code) if thread == process => return Ok(code),
            WaitStatus::Signaled(thread, signal, _) if thread == process => {
                return Ok(128 + signal as i32);
            }
            WaitStatus::PtraceSyscall(thread) => {
                let Ok(registers) = ptrace::getregs(thread) else {
                    continue;
                };
                // The kernel presets the result to this on the way in.
                if registers.rax as i64 == -i64::from(libc::ENOSYS) {
                    under_way.insert(
                        thread,
                        Call {
                            thread,
                            memory: &memory,
                            registers,
                        }
                        .change(),
                    );
                } else if let Some(change) = under_way.remove(&thread).flatten()
                    && registers.rax as i64 >= 0
                {
                    let count = counts.entry(change.clone()).or_default();
                    *count += 1;
                    let step = format!("{change} #{count}");
                    println!("{step}");
                    if step == at {
                        Command::new("bash")
                            .args(["-c", script, "fault", &process.to_string()])
                            .run()?;
                    }
                }
                (thread, None)
            }
            // A new thread begins with a stop.
            WaitStatus::Stopped(thread, Signal::SIGSTOP) | WaitStatus::PtraceEvent(thread, ..) => {
                (thread, None)
            }
            WaitStatus::Stopped(thread, signal) => (thread, Some(signal)),
            _ => continue,
        };
        // It may have been killed meanwhile.
        let _ = ptrace::syscall(thread, signal);
    }
}

struct Call<'a> {
    thread: Pid,
    memory: &'a File,
    registers: libc::user_regs_struct,
}

impl Call<'_> {
    /// What the call changes, if anything. A flush changes nothing that another process can see.
    fn change(&self) -> Option<String> {
        let libc::user_regs_struct {
            orig_rax,
            rdi,
            rsi,
            rdx,
            r10,
            ..
        } = self.registers;
        let creates = |flags: u64| flags as i32 & (libc::O_CREAT | libc::O_TRUNC) != 0;
        let (verb, object) = match orig_rax as i64 {
            libc::SYS_open if creates(rsi) => ("create", self.text(rdi)?),
            libc::SYS_openat if creates(rdx) => ("create", self.text(rsi)?),
            libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_pwrite64
            | libc::SYS_pwritev
            | libc::SYS_sendfile => ("write", self.file(rdi)?),
            libc::SYS_copy_file_range | libc::SYS_splice => ("write", self.file(rdx)?),
            libc::SYS_ioctl if rsi == libc::FICLONE => ("write", self.file(rdi)?),
            libc::SYS_ftruncate | libc::SYS_fallocate => ("resize", self.file(rdi)?),
            libc::SYS_fchmod | libc::SYS_fchown => ("set attributes of", self.file(rdi)?),
            libc::SYS_chmod | libc::SYS_chown | libc::SYS_lchown => {
                ("set attributes of", self.text(rdi)?)
            }
            libc::SYS_fchmodat | libc::SYS_fchownat => ("set attributes of", self.text(rsi)?),
            libc::SYS_mkdir => ("make directory", self.text(rdi)?),
            libc::SYS_mkdirat => ("make directory", self.text(rsi)?),
            libc::SYS_rename => ("rename to", self.text(rsi)?),
            libc::SYS_renameat | libc::SYS_renameat2 => ("rename to", self.text(r10)?),
            libc::SYS_link | libc::SYS_symlink => ("link", self.text(rsi)?),
            libc::SYS_linkat => ("link", self.text(r10)?),
            libc::SYS_symlinkat => ("link", self.text(rdx)?),
            libc::SYS_unlink | libc::SYS_rmdir => ("remove", self.text(rdi)?),
            libc::SYS_unlinkat => ("remove", self.text(rsi)?),
            libc::SYS_sendto => ("ask systemd for", self.method(rsi, rdx)?.into()),
            libc::SYS_sendmsg => {
                let (address, length) = self.first_buffer(rsi)?;
                ("ask systemd for", self.method(address, length)?.into())
            }
            _ => return None,
        };
        Some(format!("{verb} {}", without_random_names(&object)))
    }

    /// Up to 512 bytes. Fewer are there at the end of a mapping.
    fn bytes(&self, address: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; 512];
        let length = self.memory.read_at(&mut bytes, address).ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    fn text(&self, address: u64) -> Option<String> {
        let bytes = self.bytes(address)?;
        Some(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into())
    }

    /// Pipes and sockets have no path.
    fn file(&self, descriptor: u64) -> Option<String> {
        let path = std::fs::read_link(format!("/proc/{}/fd/{descriptor}", self.thread)).ok()?;
        path.is_absolute().then(|| path.display().to_string())
    }

    /// The address and the length of what the `msghdr` at `header` sends first.
    fn first_buffer(&self, header: u64) -> Option<(u64, u64)> {
        let word = |address: u64| Some(u64::from_ne_bytes(*self.bytes(address)?.first_chunk()?));
        let vector = word(header + std::mem::offset_of!(libc::msghdr, msg_iov) as u64)?;
        let length = word(vector + std::mem::offset_of!(libc::iovec, iov_len) as u64)?;
        Some((word(vector)?, length))
    }

    /// The D-Bus method that the message at `address` calls.
    fn method(&self, address: u64, length: u64) -> Option<&'static str> {
        let mut message = self.bytes(address)?;
        message.truncate(length as usize);
        let mut strings = message.split(|byte| *byte == 0);
        strings.find_map(|string| {
            METHODS
                .into_iter()
                .find(|method| method.as_bytes() == string)
        })
    }
}

fn without_random_names(path: &str) -> String {
    let parts = path.split('/').map(|part| {
        if part.starts_with(TEMPORARY) {
            "TEMPORARY"
        } else {
            part
        }
    });
    parts.collect::<Vec<_>>().join("/")
}
