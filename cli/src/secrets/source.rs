//! Masking credentials in a line of source code, in any language.

const MASK: &str = "***";
/// A line that has one of these words, alone or as part of a name, keeps none of its strings.
const SENSITIVE_WORDS: &str = "token secret secrets password passwd pwd pass pw passphrase key apikey credential credentials cred creds \
                               auth authorization authenticate bearer signature sig sas login connect dsn cookie jwt oauth webhook";
/// How the keys of well-known services begin.
const KEY_PREFIXES: &str = "sk- sk_ pk_ rk_ hf_ ghp_ gho_ ghs_ github_pat_ glpat- xox AKIA ASIA AIza eyJ dapi";
/// The least length of a key with such a prefix, and of one that is known only by its mix of letters and digits.
const LEAST_KEY_LENS: [usize; 2] = [12, 20];

pub fn masked(line: &str) -> String {
    let line = if words(line).iter().any(|word| is_sensitive(word)) { without_strings(line) } else { line.to_owned() };
    let is_break = |one: char| one.is_whitespace() || "\"'`".contains(one);
    let without_urls: String = runs(&line, is_break).map(without_url_secrets).collect();
    let is_outside_key = |one: char| !(one.is_ascii_alphanumeric() || "_-+".contains(one));
    runs(&without_urls, is_outside_key).map(|run| if is_key(run) { MASK } else { run }).collect()
}

/// Cuts `text` before and after each character for which `is_break` holds.
fn runs(text: &str, is_break: impl Fn(char) -> bool + Copy) -> impl Iterator<Item = &str> {
    text.split_inclusive(is_break)
        .flat_map(move |run| <[_; 2]>::from(run.split_at(run.trim_end_matches(is_break).len())))
}

/// In lower case, with names cut at underscores, digits and capitals.
fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, one) in " ".chars().chain(text.chars()).zip(text.chars()) {
        if before.is_lowercase() && one.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if one.is_alphabetic() { one.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

fn is_sensitive(word: &str) -> bool {
    // Names such as `PGPASSWORD` and `accesstoken` are written as one word.
    SENSITIVE_WORDS.split(' ').any(|known| word == known)
        || ["password", "secret", "token"].iter().any(|end| word.ends_with(end))
}

/// Keeps only the strings that name a field, as in `row["name"]` and `{"name": value}`. A comment goes too.
fn without_strings(line: &str) -> String {
    let (mut kept, mut rest) = (String::new(), line);
    while let Some((start, opening)) = rest.match_indices(['"', '\'', '`', '#', '/']).next() {
        kept += &rest[..=start];
        rest = &rest[start + 1..];
        match opening {
            "/" if !rest.starts_with(['/', '*']) => continue,
            "/" => return format!("{kept}{} {MASK}", &rest[..1]),
            "#" => return format!("{kept} {MASK}"),
            _ => {}
        }
        let mut is_escaped = false;
        let is_end = |one: char| {
            let is_end = !is_escaped && opening.starts_with(one);
            is_escaped = !is_escaped && one == '\\';
            is_end
        };
        let Some((text, after)) = rest.split_once(is_end) else { return kept + MASK };
        let before = kept[..kept.len() - 1].trim_end();
        let is_subscript = before
            .strip_suffix('[')
            .is_some_and(|name| name.ends_with(|last: char| last.is_alphanumeric() || "])".contains(last)));
        let is_field =
            (is_subscript && after.starts_with(']')) || (before.ends_with(['{', ',']) && after.starts_with(':'));
        kept += if is_field || text.is_empty() { text } else { MASK };
        kept += opening;
        rest = after;
    }
    kept + rest
}

/// Masks the user and password of a URL, and its query, which is where signed links have their signature.
fn without_url_secrets(run: &str) -> String {
    let Some((scheme, rest)) = run.split_once("://") else { return run.to_owned() };
    let rest = rest.rsplit_once('@').map_or(rest.to_owned(), |(_, place)| format!("{MASK}@{place}"));
    format!("{scheme}://{}", rest.split_once('?').map_or(rest.clone(), |(place, _)| format!("{place}?{MASK}")))
}

fn is_key(run: &str) -> bool {
    let has_prefix = KEY_PREFIXES.split(' ').any(|prefix| run.starts_with(prefix));
    // A name in code is made of short words. A key has a long run of characters in which digits or capitals keep coming.
    let changes = |part: &str| {
        let kind = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
        part.as_bytes().chunk_by(|a, b| kind(a) == kind(b)).count()
    };
    let is_random = |part: &str| part.len() >= LEAST_KEY_LENS[1] && 5 * changes(part) > 2 * part.len();
    let is_long = |part: &str| part.len() >= LEAST_KEY_LENS[0];
    is_random(run) || (has_prefix && run.split(['_', '-']).any(is_long))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_masked() {
        for (line, shown) in [
            (
                r#"kept.append(Client(api_key="hunter2", name='a\'b').get())"#,
                r#"kept.append(Client(api_key="***", name='***').get())"#,
            ),
            (
                r#"get(url, headers={"Authorization": "Bearer hunter2"})"#,
                r#"get(url, headers={"Authorization": "***"})"#,
            ),
            (r#"ftp.login("ada", "hunter2")  # or hunter3"#, r#"ftp.login("***", "***")  # ***"#),
            (r#"p = grow(n / 2); // dbPassword is hunter2"#, r#"p = grow(n / 2); // ***"#),
            (
                r#"run(env={"PGPASSWORD": """hunter2"""}, auth=["hunter2"])"#,
                r#"run(env={"PGPASSWORD": """***"""}, auth=["***"])"#,
            ),
            (r#"open(secret="hunter2"#, r#"open(secret="***"#),
            (
                r#"read("postgres://ada:hun@ter2@db/x", "https://a.b/c?X=hunter2")"#,
                r#"read("postgres://***@db/x", "https://a.b/c?***")"#,
            ),
            (r#"load("hf_abcdefghijklmnopqrst", "AKIAIOSFODNN7EXAMPLE")"#, r#"load("***", "***")"#),
            (r#"load("9f86d081884c7d659a2feaa0c55ad015a3bf4f1b")"#, r#"load("***")"#),
        ] {
            assert_eq!(masked(line), shown);
        }
    }

    #[test]
    fn ordinary_code_stays_as_it_is() {
        for line in [
            r#"kept.append(b"x" * (600_000 + step))  # grows"#,
            r#"rows.append(sorted(batch, key=lambda row: row["name"]))"#,
            r#"tokens = tokenizer("naïve text", return_tensors="pt")"#,
            r#"model = AutoModelForSequenceClassification.from_pretrained("google-bert/bert-base-uncased")"#,
            r#"path = hf_hub_download("s3://bucket/part-0001.parquet")"#,
            "fn read<'a>(text: &'a str) -> Vec<u8> { vec![0; 1 << 20] }",
        ] {
            assert_eq!(masked(line), line);
        }
    }
}
