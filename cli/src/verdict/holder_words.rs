//! Saying what holds memory, and what to do about that. Advice rests on the types along the path, and on nothing else.

use super::holders::Held;
use super::lines::Line;
use crate::recording::{Hold, Holder, INTERPRETER, Step};
use bytesize::ByteSize;
use serde::Serialize;

pub struct Advice {
    pub text: String,
    /// Whether the holder stops growing by itself.
    pub is_bounded: bool,
}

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
    fn split_path(&self) -> (&[Step], &[Step]) {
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

    fn has_class(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.path.iter().chain(&self.entry).any(|step| is_it(&step.class))
    }

    /// The name of the attribute or the variable that the path ends at.
    fn last_name(&self) -> &str {
        self.path.iter().rev().map(|step| &*step.access).find(|access| !access.is_empty()).unwrap_or(&self.name)
    }

    /// For holders whose types say what went wrong.
    fn specific_advice(&self) -> Option<Advice> {
        let is_in_cache = self.path.iter().any(|step| step.class.ends_with("_lru_cache_wrapper"));
        let is_bounded = is_in_cache && self.has_class(|class| class.ends_with("_lru_list_elem"));
        let is_hooks =
            self.last_name().contains("hook") && self.path.iter().any(|step| step.class.ends_with("OrderedDict"));
        let text = match (self.by, self.view) {
            (Hold::Cycle, _) => "Objects in a reference cycle wait for the garbage collector, which counts objects and not bytes. \
                                 Break the cycle, as with weakref, or call gc.collect() after each step.".to_owned(),
            (Hold::Nothing, _) => "No change to what your code keeps will free it. See whether this line's result has to be freed or \
                                   closed by a call. Otherwise make the call less often, as by reusing one object, or run it in a \
                                   worker that is replaced now and then.".to_owned(),
            _ if is_hooks => "A hook stays until it is removed, and keeps all that it refers to. Keep the handle that registering \
                              it returns, and call handle.remove() when done.".to_owned(),
            _ if self.has_class(|class| class.contains("autograd::") && class.contains("Backward")) => "A tensor that needs gradients keeps its whole autograd graph. Keep loss.item() or tensor.detach() instead.".to_owned(),
            (_, Some([shown, whole])) => format!(
                "What is kept is a view of {}, which keeps all {} of its base. Keep its {} instead.",
                ByteSize(shown),
                ByteSize(whole),
                if self.has_class(|class| class.contains("TensorImpl")) { ".clone()" } else { ".copy()" }
            ),
            _ if self.is_chain && self.path.last().is_some_and(|step| step.class == "traceback") => {
                "An exception that is raised again adds to its traceback, which keeps each frame's variables. Raise a new \
                 exception each time.".to_owned()
            }
            _ if self.has_class(|class| class == "traceback") => "A kept exception keeps its traceback, and with that each frame's variables. Keep its text \
                 instead, or error.with_traceback(None).".to_owned(),
            _ if is_bounded => "An lru_cache keeps its arguments and results up to its maxsize, and on a method each self. Lower the \
                                maxsize, or keep the result on the object with functools.cached_property.".to_owned(),
            _ if is_in_cache => "An lru_cache with no maxsize keeps every argument and result, and on a method every self. Give it a \
                                 maxsize, or keep the result on the object with functools.cached_property.".to_owned(),
            _ => return None,
        };
        Some(Advice { text, is_bounded })
    }

    fn general_advice(&self) -> String {
        let (name, last) = (self.expression(), self.split_path().0.last());
        let is_queue = self.path.iter().any(|step| step.class.ends_with("Queue"))
            || last.is_some_and(|step| step.class == "collections.deque");
        if is_queue && self.has_class(|class| class.starts_with("_asyncio.")) {
            "Tasks pile up that wait for something that does not come. Give the wait a timeout, or cancel them."
                .to_owned()
        } else if is_queue {
            "It is filled faster than it is emptied. Give it a bound, as with Queue(maxsize=…) or deque(maxlen=…), or slow \
             down what fills it.".to_owned()
        } else if self.is_own && last.is_some_and(|step| step.length.is_some()) {
            format!("Remove entries from {name} when they are no longer needed, give it a bound, or keep less in each.")
        } else if self.is_own && self.path.is_empty() {
            "A global lives until the job ends. Delete each with del when it is no longer needed, or do the work in functions.".to_owned()
        } else if self.is_own {
            format!("Replace or clear {name} when its contents are no longer needed.")
        } else if last.is_some() || self.name == INTERPRETER {
            "That is a library's own state. Look for its call to close, remove or clear, or reuse one object instead of making \
             a new one each time.".to_owned()
        } else {
            "Free or remove the blocks when they are no longer needed, or give their container a bound.".to_owned()
        }
    }
}

/// `None` if neither the holder nor a known library says anything. `is_growing` is false for memory that is only large.
pub fn advice(held: Option<&Held>, lines: &[Line], is_growing: bool) -> Option<Advice> {
    /// A line that explains less of a finding does not speak for it.
    const LEAST_SHARE: f64 = 0.15;
    let mut remedies =
        lines.iter().filter(|line| line.share >= LEAST_SHARE).filter_map(|line| Some((line.remedy?, line.share)));
    let remedy = remedies.find(|(remedy, _)| is_growing || remedy.shrinks_peak);
    let remedy = remedy.map(|(remedy, share)| Advice {
        text: remedy.advice.to_owned(),
        is_bounded: remedy.is_bounded && share >= 0.5,
    });
    let Some(Held { holder, share }) = held else { return remedy };
    // A library is not to blame for what the user's own list keeps.
    let is_users_container = holder.is_own && matches!(&holder.path[..], [only] if only.length.is_some());
    let general = || is_growing.then(|| Advice { text: holder.general_advice(), is_bounded: false });
    let specific =
        holder.specific_advice().map(|advice| Advice { is_bounded: advice.is_bounded && *share >= 0.5, ..advice });
    specific.or(remedy.filter(|_| !is_users_container)).or_else(general)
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
