use super::sources::{from_toml, from_variables};
use super::*;

fn parse(toml: &str) -> Result<Config, String> {
    let settings = from_toml(&format!("data-dir = 'd'\n{toml}"), "in f.toml")?;
    Config::new(&settings).map_err(|error| error.0)
}

#[test]
fn a_file_takes_values_as_people_write_them() {
    let config = parse(
        "name = 'b'\ninsecure = true\nset = ['timeouts.flush=1m']\n\
         [storage]\nsegment_size = '64 MiB'\n[timeouts]\nquorum = '1s 500ms'",
    );
    let config = config.unwrap();
    assert_eq!(
        (config.name.as_str(), config.insecure, config.segment_bytes),
        ("b", true, 64 << 20)
    );
    assert_eq!(config.dynamic.timeouts.quorum, Duration::from_millis(1500));
    assert_eq!(config.dynamic.timeouts.flush, Duration::from_secs(60));
}

#[test]
fn the_cluster_may_be_a_text_a_list_or_a_table() {
    let expected = BTreeMap::from([("n1".into(), "a:1".into()), ("n2".into(), "[::1]:2".into())]);
    for form in ["'n1=a:1, n2=[::1]:2'", "['n1=a:1', 'n2=[::1]:2']", "{n1 = 'a:1', n2 = '[::1]:2'}"]
    {
        assert_eq!(parse(&format!("cluster = {form}")).unwrap().cluster, expected);
    }
}

#[test]
fn a_misspelt_key_gets_the_nearest_one() {
    let error = parse("[storage]\nsegmnet_size = '16MiB'").unwrap_err();
    let expected =
        r#"unknown setting "storage.segmnet_size" in f.toml: did you mean storage.segment_size?"#;
    assert_eq!(error, expected);
}

#[test]
fn a_key_outside_its_table_gets_its_full_name() {
    assert!(parse("quorum = '1s'").unwrap_err().ends_with("did you mean timeouts.quorum?"));
}

#[test]
fn a_bad_value_is_refused_with_what_would_do() {
    for (toml, expected) in [
        ("storage.segment_size = '1MiB'", "from 16MiB to 2GiB"),
        ("storage.segment_size = '9TiB'", "from 16MiB to 2GiB"),
        ("timeouts.flush = 5", "for timeouts.flush in f.toml: write a duration with its unit"),
        ("timeouts.flush = '0s'", "above zero"),
        ("listen = '7400'", "HOST:PORT"),
        ("cluster = 'n1=a:1,n1=a:2'", "repeats"),
        ("cluster = ''", "lists no node"),
        ("cluster = 'n2=a:1'", "does not list this node, n1"),
        ("name = ", "line 2"),
        ("[[token]]\nsecret = 'x'", "a file of their own"),
        ("retention.max_size = 100", "at least 64KiB"),
        ("join = ''", "HOST:PORT"),
        ("join = 'a:1'", "needs its own --name"),
        ("name = 'n1'\njoin = 'a:1'\ncluster = 'n1=a:1'", "give only one"),
    ] {
        let error = parse(toml).unwrap_err();
        assert!(error.contains(expected), "{toml}: {error}");
    }
}

#[test]
fn every_key_has_a_variable() {
    let variables = BTreeMap::from([
        ("RAFTLOG_DATA_DIR", "d"),
        ("RAFTLOG_TIMEOUTS_PAGE_CACHE", "3s"),
        ("RAFTLOG_SET", "timeouts.flush=4s name=x"),
    ]);
    let settings = from_variables(|name| variables.get(name).map(|text| text.to_string()));
    let Config { name, dynamic: DynamicConfig { timeouts, .. }, .. } =
        Config::new(&settings.unwrap()).unwrap();
    assert_eq!(
        (name.as_str(), timeouts.page_cache.as_secs(), timeouts.flush.as_secs()),
        ("x", 3, 4)
    );
}

#[test]
fn the_commented_values_of_the_sample_file_are_the_defaults() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../deploy/raftlog.toml");
    let sample = std::fs::read_to_string(path).unwrap();
    let load = |text: &str| Config::new(&from_toml(text, "").unwrap()).unwrap();
    let uncommented = sample.lines().map(|line| match line.strip_prefix("# ") {
        Some(setting) if setting.contains(" = ") => setting,
        _ => line,
    });
    assert_eq!(load(&uncommented.collect::<Vec<_>>().join("\n")), load(&sample));
}
