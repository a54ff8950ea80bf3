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
        ("bucket.url = 'records'", "s3://BUCKET/PREFIX"),
        ("bucket.url = 'https://records.example.net'", "goes in bucket.endpoint"),
        ("bucket.url = 's3://'", "a bucket's name"),
        ("bucket.url = 's3://store:9000/records'", "goes in bucket.endpoint"),
        ("bucket.url = 's3://records/a/../b'", "the prefix"),
        ("bucket.url = 's3://records/a//b'", "the prefix"),
        ("bucket.url = 'file://share/records'", "three slashes"),
        ("bucket.endpoint = 'store:9000'", "http://HOST:PORT"),
        ("bucket.endpoint = 'http://store:90000'", "http://HOST:PORT"),
        ("bucket.endpoint = 'http://:9000'", "http://HOST:PORT"),
        ("bucket.endpoint = 'http://store/records'", "goes in bucket.url"),
        ("bucket.endpoint = 'http://store'", "needs bucket.url"),
        ("bucket = {url = 'file:///share', endpoint = 'http://store'}", "only for an s3://"),
        ("bucket.region = 'US East'", "such as eu-west-1"),
        ("bucket.instance_credentials = 'maybe'", "one of true, false"),
    ] {
        let error = parse(toml).unwrap_err();
        assert!(error.contains(expected), "{toml}: {error}");
    }
}

#[test]
fn a_bucket_url_may_have_a_prefix_and_a_trailing_slash() {
    for (text, expected) in [
        ("s3://records", "s3://records"),
        ("s3://records/", "s3://records"),
        (" s3://records/a/b/ ", "s3://records/a/b"),
        ("file:///mnt/team@share/", "file:///mnt/team@share"),
    ] {
        let url = parse(&format!("bucket.url = '{text}'")).unwrap().bucket.url;
        assert_eq!(url.unwrap().to_string(), expected);
    }
}

#[test]
fn an_endpoint_is_kept_in_the_form_that_is_signed() {
    for (text, expected) in [
        ("HTTPS://Store:443/", "https://store"),
        ("http://store:443", "http://store:443"),
        ("http://[0:0::1]:80", "http://[::1]"),
        ("http://[::1]", "http://[::1]"),
    ] {
        assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), expected);
    }
}

#[test]
fn none_or_nothing_takes_a_bucket_setting_back() {
    let file = "data_dir = 'd'\n\
                [bucket]\nurl = 's3://records'\nendpoint = 'http://[::1]:9000/'\nregion = 'auto'";
    for text in ["none", ""] {
        let mut settings = from_toml(file, "").unwrap();
        let keys = ["url", "endpoint", "region", "instance_credentials"];
        settings.extend(keys.map(|key| sources::Setting::new(&format!("bucket.{key}"), text, "")));
        assert_eq!(Config::new(&settings).unwrap().bucket, BucketConfig::default());
    }
}

#[test]
fn credentials_in_a_url_are_refused_and_not_repeated() {
    for toml in [
        "bucket.url = 's3://id:hunter2@records'",
        "bucket.url = 's3://id:a/hunter2@records/prefix'",
        "bucket.url = 's3://records?secret=hunter2'",
        "bucket.url = 'https://id:hunter2@store/records'",
        "bucket.endpoint = 'https://id:hunter2@store'",
    ] {
        let error = parse(toml).unwrap_err();
        assert!(error.contains("AWS_SECRET_ACCESS_KEY") && !error.contains("hunter2"), "{error}");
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
