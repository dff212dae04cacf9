//! The text of the user's lines.

use crate::recording::Place;
use crate::secrets;
use std::fs;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LINE_CHARS: usize = 160;
const MAX_CONTEXT_LINES: usize = 8;

/// `None` for anything but an ordinary file of a likely size.
pub fn read(path: &str) -> Option<String> {
    fs::metadata(path).ok().filter(|file| file.is_file() && (1..=MAX_FILE_BYTES).contains(&file.len()))?;
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// All source that is shown or stored passes through here.
fn shortened(line: &str) -> String {
    secrets::masked(line.trim()).chars().take(MAX_LINE_CHARS).collect()
}

/// Gives a place its line from `text`, which is its file's, and in Python its context.
pub fn annotate(place: &mut Place, text: &str) -> Option<()> {
    let (lines, index) = (text.lines().collect::<Vec<_>>(), (place.line? as usize).checked_sub(1)?);
    place.source = Some(shortened(lines.get(index)?));
    place.context = place.address.is_none().then(|| context(&lines, index)).filter(|context| !context.is_empty());
    Some(())
}

/// Decorators, and lines that make or keep reference cycles, each ended by a newline. They come from the top-level
/// definition that has the line, and from those that it names.
fn context(lines: &[&str], index: usize) -> String {
    let is_top = |line: &str| line.starts_with(|first: char| first.is_alphabetic() || "_@".contains(first));
    let words = |line| str::split(line, |one: char| !one.is_alphanumeric() && one != '_');
    let code = |line| shortened(str::split(line, '#').next().unwrap_or_default());
    let is_telling = |line: &String| {
        line.starts_with('@')
            || line.ends_with("= self")
            || line.contains(".parent = ")
            || line.ends_with(".append(self)")
    };
    let (mut found, mut start) = (Vec::new(), 0);
    for block in lines.chunk_by(|before, line| before.starts_with('@') || !is_top(line)) {
        let definition = block.iter().find_map(|line| line.strip_prefix("class ").or(line.strip_prefix("def ")));
        let name = definition.and_then(|rest| words(rest).next());
        if (start..start + block.len()).contains(&index) || words(lines[index]).any(|word| Some(word) == name) {
            found.extend(block.iter().copied().map(code).filter(is_telling));
        }
        start += block.len();
    }
    found.extend(lines.iter().filter(|line| line.trim_start().starts_with("gc.disable(")).copied().map(code));
    found.sort_by_key(|line| !line.contains("cache"));
    found.dedup();
    found.iter().take(MAX_CONTEXT_LINES).map(|line| format!("{line}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_the_context_of_its_class_and_of_what_it_calls() {
        let text = "@other\ndef f(): pass\nclass Model:\n    def __init__(self):\n        self.me = self  # loop\n\n    \
                    @cache\n    def score(self): pass\nModel().score()\nprint(1)\n";
        let at = |line| {
            let mut place = Place { line: Some(line), ..Place::default() };
            annotate(&mut place, text);
            (place.source, place.context)
        };
        let context = Some("@cache\nself.me = self\n".to_owned());
        assert_eq!(at(9), (Some("Model().score()".into()), context.clone()));
        assert_eq!([at(4).1, at(10).1, at(11).0, at(0).0], [context, None, None, None]);
    }
}
