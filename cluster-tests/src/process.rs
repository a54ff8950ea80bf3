//! A child process whose output goes to files, and that does not outlive its owner.

use std::fs;
use std::io::Write;
use std::process::{Child, ChildStdin, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::wait_for;

pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Finished {
    /// The exit code, or `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Does nothing once the process has been waited for, when its id may be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub async fn finish(&mut self) -> Finished {
        let status = wait_for("a process to end", async || self.child.try_wait().unwrap()).await;
        Finished {
            code: status.code(),
            stdout: fs::read(&self.stdout).unwrap(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a command to its end, with `input` on its standard input.
pub async fn run(command: &mut Command, input: &[u8]) -> Finished {
    let mut process = Process::spawn(command);
    let mut stdin = process.take_stdin();
    let input = input.to_vec();
    // A command that refuses its input may close the pipe early.
    std::thread::spawn(move || stdin.write_all(&input).ok());
    process.finish().await
}

impl Finished {
    /// Checks that the process succeeded, and returns its standard output.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(
            self.code,
            Some(0),
            "{}{}",
            self.stderr,
            String::from_utf8_lossy(&self.stdout[..self.stdout.len().min(2000)])
        );
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Checks that the process ended with `code` and exactly one error, which mentions `expected`.
    #[track_caller]
    pub fn assert_failed(&self, code: i32, expected: &str) {
        let errors: Vec<&str> =
            self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        let is_as_expected =
            self.code == Some(code) && errors.len() == 1 && errors[0].contains(expected);
        assert!(
            is_as_expected,
            "expected {code} and {expected:?}, got {:?}:\n{}",
            self.code, self.stderr
        );
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
