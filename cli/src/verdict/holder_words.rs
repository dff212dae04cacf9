//! Saying what holds memory.

use super::holders::Held;
use crate::recording::{Hold, Holder, INTERPRETER, Step};
use serde::Serialize;

/// Without its module or its namespace.
fn short(class: &str) -> &str {
    let name = class.split('<').next().unwrap_or_default();
    let start = name.rfind(['.', ':']).map_or(0, |parting| parting + 1);
    &class[start..]
}

fn with_article(noun: &str) -> String {
    let is_vowel = noun.starts_with(['a', 'e', 'i', 'o', 'A', 'E', 'I', 'O']) || noun.starts_with("nd");
    format!("{} {noun}", if is_vowel { "an" } else { "a" })
}

/// The steps after a path's first. One that Python code cannot name is shown by its type, unless it is the last.
fn accesses(steps: &[Step]) -> String {
    let text = |(index, step): (usize, &Step)| match (&*step.access, short(&step.class)) {
        ("", class) if index > 0 && index + 1 < steps.len() && !class.is_empty() && class != "dict" => {
            format!(" → {class}")
        }
        (access, _) => access.to_owned(),
    };
    steps.iter().enumerate().map(text).collect()
}

impl Holder {
    /// The steps up to the last Python object that has a name or is a container, and those after that.
    pub(super) fn split_path(&self) -> (&[Step], &[Step]) {
        let is_shown = |(index, step): (usize, &Step)| {
            !step.is_native && (index == 0 || !step.access.is_empty() || step.length.is_some())
        };
        self.path.split_at(self.path.iter().enumerate().rposition(is_shown).map_or(0, |last| last + 1))
    }

    /// How the user's code would name it.
    pub fn expression(&self) -> String {
        let (function, tail) = (self.function.as_deref().unwrap_or_default(), accesses(self.split_path().0));
        match self.by {
            Hold::Global if self.path.is_empty() => format!("the globals of {}", self.name),
            Hold::Symbol if self.name == INTERPRETER => {
                format!("the interpreter's own state{tail}, such as atexit's callbacks")
            }
            Hold::Global => format!("{}{tail}", self.name),
            Hold::Local => format!("{}{tail} in {function}()", self.name),
            Hold::Temporary => format!("a value{tail} that {function}() is working on"),
            Hold::Symbol if self.name.is_empty() => format!("a global{tail} in {function}"),
            Hold::Symbol => format!("{}{tail} in {function}", self.name),
            Hold::Stack => format!("a variable{tail} on the stack of {}", self.name),
            Hold::Mapping => {
                "memory outside the heap, such as a thread-local variable or another allocator's".to_owned()
            }
            Hold::Cycle => "a reference cycle".to_owned(),
            Hold::Nothing => "nothing".to_owned(),
        }
    }

    /// What the memory piles up in.
    fn pile(&self) -> Option<String> {
        let (objects, natives) = self.split_path();
        let is_chain = self.is_chain && !natives.is_empty();
        let class = natives
            .iter()
            .rev()
            .filter(|step| step.is_native || !is_chain || !natives.iter().any(|step| step.is_native))
            .map(|step| short(&step.class))
            .find(|class| !class.is_empty());
        let native = match (class, is_chain) {
            (Some(class), true) => Some(format!("a chain of {class}")),
            (None, true) => Some("a chain of blocks".to_owned()),
            (class, false) => class.map(with_article),
        };
        let Some(last) = objects.last() else { return native };
        let object = match (short(&last.class), last.length) {
            (class, _) if self.is_chain && natives.is_empty() => format!("the first of a chain of {class} objects"),
            (class, Some(length)) => format!("{} of {length}", with_article(class)),
            (class, None) => with_article(class),
        };
        let growing = if self.is_growing { " that keeps growing" } else { "" };
        Some(format!("{object}{growing}{}", native.map(|native| format!(", which keeps {native}")).unwrap_or_default()))
    }

    /// Where in a typical entry the memory is.
    fn entry_text(&self) -> Option<String> {
        if self.is_chain && self.entry.iter().all(|step| step.is_native) {
            return None;
        }
        let subject = if self.is_chain { "each link" } else { "each entry" };
        let typed =
            self.entry.iter().rposition(|step| !step.is_native).map_or(&self.entry[..], |last| &self.entry[..=last]);
        let is_named = |step: &Step| step.access.starts_with('.') || step.access.starts_with("['");
        let class = |step: &Step| Some(short(&step.class).to_owned()).filter(|class| !class.is_empty());
        // An array's base is a detail of the array, and a collection's first step is only its entry.
        let is_shown = |(index, step): (usize, &Step)| {
            is_named(step) && step.access != ".base" && (index > 0 || step.access.starts_with('.'))
        };
        let Some(index) = typed.iter().enumerate().rposition(is_shown) else {
            let first = typed.iter().find_map(class)?;
            let inner = typed.iter().rev().find_map(class).filter(|inner| *inner != first);
            return Some(format!(
                "{subject} is {}{}",
                with_article(&first),
                inner.map(|inner| format!(" that holds {}", with_article(&inner))).unwrap_or_default()
            ));
        };
        let items = typed.get(index + 1).filter(|_| typed[index].length.is_some()).and_then(class);
        let items = items.map(|items| format!(" of {items}")).unwrap_or_default();
        let parent = index.checked_sub(1).map_or(self.path.last(), |before| typed.get(before));
        let (owner, step) = (parent.and_then(class).unwrap_or_default(), &typed[index]);
        let outermost =
            class(&typed[0]).filter(|first| index > 0 && !self.is_chain && *first != owner && first != "method");
        let subject = outermost.map_or(subject.to_owned(), |first| format!("each {first}"));
        Some(format!("{subject} → {owner}{}, {}{items}", step.access, with_article(&class(step)?)))
    }

    /// One line, and another with a detail.
    pub fn lines(&self) -> (String, Option<String>) {
        let first = |steps: &[Step]| steps.first().map(|step| short(&step.class).to_owned());
        match self.by {
            Hold::Cycle => {
                let round =
                    first(&self.path).map(|class| format!("{class}{} leads back to itself", accesses(&self.path)));
                ("only garbage in a reference cycle, which the collector has not freed".to_owned(), round)
            }
            Hold::Nothing => {
                let class = first(&self.entry).map(|class| format!("the largest is {}", with_article(&class)));
                ("nothing: no pointer to these blocks is left, so native code has lost them".to_owned(), class)
            }
            _ => (
                format!("{}{}", if self.is_also { "also " } else { "" }, self.expression())
                    + &self.pile().map(|pile| format!(", {pile}")).unwrap_or_default(),
                self.entry_text(),
            ),
        }
    }
}

impl Serialize for Held {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { holder, share } = self;
        let ((summary, detail), last) = (holder.lines(), holder.path.iter().rfind(|step| !step.class.is_empty()));
        let last = holder.split_path().0.last().or(last).filter(|_| holder.by != Hold::Cycle);
        let fields = serde_json::json!({
            "by": holder.by,
            "path": holder.expression(),
            "type": last.map(|step| &step.class),
            "length": last.and_then(|step| step.length),
            "share": share,
            "summary": summary,
            "detail": detail,
        });
        fields.serialize(serializer)
    }
}
