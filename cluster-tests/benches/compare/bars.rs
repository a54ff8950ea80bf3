//! The rates as an SVG. Each workload has its own scale.

use crate::systems::System;

pub fn draw(workloads: &[(String, Vec<(System, f64)>)]) -> String {
    let mut shapes = String::new();
    let mut y = 8;
    for (title, rates) in workloads {
        y += 22;
        shapes +=
            &format!("<text x='12' y='{y}' font-weight='bold'>{title}, records a second</text>\n");
        let highest = rates.iter().map(|(_, rate)| *rate).fold(1.0, f64::max);
        for (system, rate) in rates {
            let (name, colour) = match system {
                System::Unary => ("raftlog, unary", "#84adff"),
                System::Crate => ("raftlog, crate", "#1570ef"),
                System::Kafka => ("the Kafka port", "#1570ef"),
                System::Rocketmq => ("the RocketMQ port", "#1570ef"),
                System::Plain => ("not idempotent", "#84adff"),
                System::BaselineUnary | System::BaselineCrate => ("the baseline", "#84adff"),
                System::Etcd => ("etcd", "#667085"),
                System::Nats => ("NATS, no flush", "#667085"),
                System::Disk => ("the disk alone", "#d0d5dd"),
            };
            let width = 440.0 * rate / highest;
            y += 22;
            shapes += &format!(
                "<text x='126' y='{y}' text-anchor='end'>{name}</text>\
                 <rect x='134' y='{}' width='{width:.0}' height='16' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{rate:.0}</text>\n",
                y - 13,
                width + 140.0
            );
        }
        y += 14;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='660' height='{y}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"
    )
}
