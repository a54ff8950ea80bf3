//! Wrong usage gets one clear message and exit status 2, before anything is touched.

use std::process::Command;

/// Runs the command in an empty folder, which must stay empty, with `file` as its settings file.
/// Returns the message.
fn refused(arguments: &str, variables: &[(&str, &str)], file: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, file).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_raftlog"));
    command.args(arguments.split(' ')).current_dir(&folder).env_clear();
    command.env("RAFTLOG_CONFIG", config.path()).envs(variables.iter().copied());
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{message}");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    message
}

#[test]
fn a_mistake_is_named_with_its_remedy() {
    for (arguments, expected) in [
        ("serve", "give one with --data-dir"),
        ("serve --data-dir d --set storage.segment_sise=1", "did you mean storage.segment_size?"),
        ("serve --data-dir d --set timeouts.flush", "write KEY=VALUE"),
        ("serve --data-dir d --listen 7400", "HOST:PORT"),
        ("serve --data-dir d --listen 0.0.0.0:0", "add --insecure"),
        ("topics --endpoints localhost", "HOST:PORT"),
        ("read t --timeout 5", "such as 500ms"),
        ("bench --size 5MiB", "at most 4MiB"),
        ("read t --since 01/02/2024", "a date in UTC (2026-03-01)"),
        ("serve --data-dir d --set tls.cert=c", "TLS takes all of"),
        ("certs --out d n1=host:7400", "leave out any port"),
        ("topics --ca absent", "cannot read absent"),
        ("read t --last 1 --group g", "cannot be used with"),
        ("append t --format exact --key-field a", "need --format jsonl"),
        ("append t --follow", "needs a file"),
        ("append t --follow a.log a.log.1", "name only the newest"),
        ("append t --delimiter ;", "needs --format csv"),
        ("append t --encoding ansi", "such as windows-1252"),
        ("append t --delay 31d", "the limit is 30 days"),
        ("append t --producer p --ack page-cache", "cannot go with"),
    ] {
        let message = refused(arguments, &[], "");
        assert!(message.contains(expected), "{arguments}: {message}");
    }
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    // The name that wins shows in the complaint that --cluster lacks it.
    let file = "name = 'file'\ndata_dir = 'd'\ncluster = 'x=a:1'";
    let variable = ("RAFTLOG_NAME", "variable");
    assert!(refused("serve", &[], file).contains("this node, file:"));
    assert!(refused("serve", &[variable], file).contains("this node, variable:"));
    assert!(refused("serve --name flag", &[variable], file).contains("this node, flag:"));
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let output =
            Command::new(env!("CARGO_BIN_EXE_raftlog")).args(["completions", shell]).output();
        let script = String::from_utf8(output.unwrap().stdout).unwrap();
        for word in ["expect-offset", "growing", "redrive", "keep-tombstones"] {
            assert!(script.contains(word), "{shell}: {word}");
        }
    }
}
