//! Starts a job's command as a shell would, in two steps.
//!
//! `std::process::Command` will not do: it changes SIGPIPE, refuses a script with no `#!` line, and cannot pause
//! between fork and exec.

#![allow(unsafe_code)]

use std::ffi::{CString, OsString, c_char};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use gpulease_core::ProcessId;

use crate::inherited::Inherited;
use crate::{process, signals};

/// A child that waits at a gate. If the gate is dropped, or this process dies, it exits without running anything.
pub struct Gated {
    pub process: ProcessId,
    gate: UnixStream,
}

/// What happened to a child.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Exited(i32),
    Killed(i32),
    Stopped(i32),
}

fn c_strings(strings: impl IntoIterator<Item = OsString>) -> io::Result<Vec<CString>> {
    strings.into_iter().map(|string| Ok(CString::new(string.into_vec())?)).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

impl Gated {
    /// Makes this process a subreaper, so that the job's orphans stay below it, and forks. It must have one thread,
    /// and all signals blocked.
    pub fn fork(
        command: &[OsString],
        environment: Vec<(OsString, OsString)>,
        inherited: &Inherited,
    ) -> io::Result<Gated> {
        let arguments = c_strings(command.iter().cloned())?;
        let variables = c_strings(environment.into_iter().map(|(name, value)| [name, value].join("=".as_ref())))?;
        let (arguments, variables) = (pointers(&arguments), pointers(&variables));
        let (gate, mut inside) = UnixStream::pair()?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // SAFETY: the child makes only system calls, on null-terminated arrays that were built before the fork.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                drop(gate);
                if inside.read_exact(&mut [0]).is_ok() {
                    inherited.restore();
                    libc::execvpe(arguments[0], arguments.as_ptr(), variables.as_ptr());
                    inside.write_all(&io::Error::last_os_error().raw_os_error().unwrap_or(0).to_ne_bytes()).ok();
                }
                libc::_exit(125);
            }
            pid
        };
        let pid = u32::try_from(pid).map_err(|_| io::Error::last_os_error())?;
        let info = process::inspect(pid).ok_or_else(|| io::Error::other("the new process is not in /proc"))?;
        Ok(Gated { process: info.id, gate })
    }

    /// Lets the child run its command. An error says why it could not.
    pub fn open(mut self) -> io::Result<()> {
        let mut errno = [0; 4];
        match self.gate.write_all(&[1]).and_then(|()| self.gate.read_exact(&mut errno)) {
            Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
            // The gate closes on exec. If the child was killed instead, its status will say so.
            Err(_) => Ok(()),
        }
    }

    pub fn abandon(self) {
        kill_and_reap(self.process.pid);
    }
}

pub(crate) fn kill_and_reap(child: u32) {
    signals::send(child as i32, libc::SIGKILL);
    // SAFETY: the status may be left out.
    unsafe { libc::waitpid(child as i32, std::ptr::null_mut(), 0) };
}

/// Collects every child that has changed, adopted orphans too, and says whether any child is left.
pub fn reap(mut each: impl FnMut(u32, Change)) -> bool {
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for the call.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) } {
            -1 => return false,
            0 => return true,
            pid if libc::WIFEXITED(status) => each(pid as u32, Change::Exited(libc::WEXITSTATUS(status))),
            pid if libc::WIFSIGNALED(status) => each(pid as u32, Change::Killed(libc::WTERMSIG(status))),
            pid => each(pid as u32, Change::Stopped(libc::WSTOPSIG(status))),
        }
    }
}

/// Starts a helper in a process group of its own, with no input or output and no signal blocked. Returns its PID.
pub fn start_apart(mut command: Command) -> io::Result<u32> {
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(|| {
            signals::SignalSet::of([]).block_only();
            Ok(())
        })
    };
    command.spawn().map(|child| child.id())
}
