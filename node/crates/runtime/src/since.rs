//! The times that `--since` and the console take.

use jiff::Timestamp;

const FORMS: &str = "write a time with its zone (2026-03-01T14:30:00Z), a date in UTC (2026-03-01), \
                     or how long ago (15m)";

/// In milliseconds since the Unix epoch, rounded up.
pub fn parse(text: &str, now_ms: i64) -> Result<i64, String> {
    let text = text.trim().trim_end_matches(" ago");
    let ago = || {
        let now = Timestamp::from_millisecond(now_ms).ok()?;
        now.checked_sub(humantime::parse_duration(text).ok()?).ok()
    };
    let date = || format!("{text}T00:00:00Z").parse().ok().filter(|_| text.contains('-'));
    let time = text.parse().ok().or_else(date).or_else(ago);
    let time = time.ok_or_else(|| format!("it is unclear or ambiguous: {FORMS}"))?;
    Ok((Timestamp::as_nanosecond(time) + 999_999).div_euclid(1_000_000) as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_accepted_form_gives_its_time() {
        for text in [
            "2018-02-01",
            "2018-02-01T00:00:00Z",
            "2018-02-01 01:30:00+01:30",
            "2018-01-31t23:59:59.9991z",
        ] {
            assert_eq!(parse(text, 0), Ok(1_517_443_200_000), "{text}");
        }
        assert_eq!(parse("15m ago", 1_000_000), Ok(100_000));
    }

    #[test]
    fn an_ambiguous_or_impossible_time_is_refused_with_the_forms() {
        for text in [
            "01/02/2018",
            "1.2.2018",
            "01-02-2018",
            "2018-02-01T10:00:00",
            "2018-02-30",
            "20180201",
            "15",
            "",
            "99999999y",
        ] {
            assert!(parse(text, 0).is_err_and(|error| error.contains(FORMS)), "{text}");
        }
    }
}
