//! Sizes on the command line.

use millpond::__private::settings::{SIZE_FORMS, parse_size};

/// No job can start in less.
const LEAST_LIMIT: u64 = 1 << 20;
/// A smaller number with no unit was more likely meant in GiB than in MiB.
const LIKELY_MIB_FROM: f64 = 128.0;

/// For every flag. A small number with no unit is refused, since no flag is about a few bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    match text.parse::<f64>() {
        Ok(number) if number > 0.0 && number < LEAST_LIMIT as f64 => {
            let unit = if number < LIKELY_MIB_FROM { "GiB" } else { "MiB" };
            Err(format!(
                "with no unit that is a number of bytes, in which no job can start; did you mean {number}{unit}?"
            ))
        }
        _ => parse_size(text.as_bytes()).ok_or_else(|| format!("expected {SIZE_FORMS}")),
    }
}

/// For a limit that a job has to live within.
pub fn limit(text: &str) -> Result<u64, String> {
    let bytes = size(text)?;
    let number = text.trim().trim_end_matches(char::is_alphabetic).trim_end();
    if bytes < LEAST_LIMIT {
        Err(format!("no job can start in less than 1MiB; did you mean {number}MiB?"))
    } else {
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_that_is_too_small_is_refused_with_its_likely_unit() {
        let guess = |text| limit(text).unwrap_err().rsplit(' ').next().unwrap().to_owned();
        assert_eq!(
            ["8", "0.5", " 16000 ", "512 KB", "900b"].map(guess),
            ["8GiB?", "0.5GiB?", "16000MiB?", "512MiB?", "900MiB?"]
        );
        assert_eq!(["1MiB", "1048576", " 2 gb "].map(limit), [Ok(1 << 20), Ok(1 << 20), Ok(2_000_000_000)]);
        assert!(size("1KiB") == Ok(1024) && size("0").is_err() && size("1,5GB").is_err());
    }
}
