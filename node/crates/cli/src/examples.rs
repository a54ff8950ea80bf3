//! The examples at the end of each command's help.

use clap::Command;

/// Each example shows in the help of every command that it names.
const EXAMPLES: &[&str] = &[
    "raftlog dev --dir /tmp/cluster",
    "raftlog serve --data-dir /var/lib/raftlog",
    "raftlog serve --config /etc/raftlog/raftlog.toml",
    "raftlog append logs app.log.2.gz app.log.1",
    "raftlog append logs /var/log/app.log --follow --producer web-1",
    "raftlog append orders orders.csv --format csv --key-field customer",
    "raftlog append events export.json --format json --tag-field kind",
    "raftlog read orders --last 10",
    "raftlog read orders --since 15m --tag paid --format records",
    "raftlog read orders --group billing --follow",
    "raftlog read orders --group export -- ./load.sh",
    "raftlog find orders customer-42 --count 1",
    "raftlog groups --json",
    "raftlog topics --json",
    "raftlog topic create orders --partitions 4 --max-age 7d",
    "raftlog topic update orders --max-size 10GiB",
    "raftlog topic describe orders",
    "raftlog topic truncate orders --partition 0 --before 1000",
    "raftlog topic erase orders --key customer-42",
    "raftlog topic delete orders",
    "raftlog group reset billing orders --to earliest",
    "raftlog group delete billing",
    "raftlog subscription create orders mailer --ordered-by-key --max-attempts 5",
    "raftlog subscription update orders mailer --lease 2m",
    "raftlog subscription list orders",
    "raftlog subscription describe orders mailer",
    "raftlog subscription reset orders mailer --since 1h",
    "raftlog subscription redrive orders mailer",
    "raftlog subscription delete orders mailer",
    "raftlog work orders mailer --concurrency 4 -- ./send-mail.sh",
    "raftlog delayed list orders",
    "raftlog delayed cancel orders --all",
    "raftlog clean",
    "raftlog archive list orders",
    "raftlog archive list --file 00000000000000004711-5f0c2a9e41d7b386.arc",
    "raftlog archive give-up 00000000000000004711-5f0c2a9e41d7b386.arc",
    "raftlog bucket release CLUSTER_ID",
    "raftlog status --watch",
    "raftlog bench --writers 4 --batch 100 --seconds 10",
    "raftlog bench --rates 1000,10000,100000 --chart latency.svg",
    "raftlog member list",
    "raftlog member remove n3",
    "raftlog leader transfer n2",
    "raftlog upgrade status",
    "raftlog upgrade finish",
    "raftlog backup cluster.backup",
    "raftlog restore cluster.backup --data-dir /var/lib/raftlog",
    "raftlog recover --data-dir /var/lib/raftlog",
    "raftlog inspect /var/lib/raftlog",
    "raftlog certs --out secrets n1=10.0.0.1 n2=10.0.0.2 n3=10.0.0.3",
    "raftlog completions bash",
];

/// `path` is the words that call `parent`.
pub fn add_to_subcommands(parent: Command, path: &str) -> Command {
    parent.mut_subcommands(|command| {
        let path = format!("{path} {}", command.get_name());
        let names_command =
            |example: &&&str| format!("{example} ").starts_with(&format!("{path} "));
        let lines = EXAMPLES.iter().filter(names_command).map(|example| format!("\n  {example}"));
        let notes =
            command.get_after_help().map(|notes| format!("{notes}\n\n")).unwrap_or_default();
        let help = format!("{notes}Examples:{}", String::from_iter(lines));
        add_to_subcommands(command.after_help(help), &path)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example() {
        let root = crate::command();
        let mut commands = Vec::from_iter(root.get_subcommands());
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().unwrap().to_string();
            let (_, examples) = help.split_once("Examples:").unwrap();
            assert!(
                examples.contains(&format!(" {}", command.get_name())),
                "{}",
                command.get_name()
            );
            commands.extend(command.get_subcommands());
        }
    }

    #[test]
    fn a_commands_own_notes_stay_above_its_examples() {
        let root = crate::command();
        let help = root.find_subcommand("work").unwrap().get_after_help().unwrap().to_string();
        assert!(
            help.starts_with("The record's value is on the command's standard input"),
            "{help}"
        );
    }

    #[test]
    fn every_example_parses() {
        let root = crate::command();
        for example in EXAMPLES {
            root.clone().try_get_matches_from(example.split(' ')).unwrap();
        }
    }
}
