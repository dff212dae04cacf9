//! Telling the user's Python files from others.

/// Who wrote a file of Python code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Author {
    /// The standard library, a launcher script, or generated code.
    Python,
    /// Whoever runs the program.
    User,
    /// An installed package.
    Package,
}

impl Author {
    /// Judged by the path alone.
    pub fn of(file: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| file.contains(part));
        let (folder, name) = file.rsplit_once('/').unwrap_or(("", file));
        let is_typed = ["<stdin", "<ipython-input-", "<python-input-"].iter().any(|start| file.starts_with(start));
        let is_launcher = folder.ends_with("/bin") && !name.ends_with(".py");
        if has(&["/site-packages/", "/dist-packages/", ".egg/"]) {
            Self::Package
        } else if has(&["/lib/python3", "/lib64/python3", "/torchinductor_", "/__autograph_generated_file"])
            || is_launcher
            || (file.starts_with('<') && !is_typed)
        {
            Self::Python
        } else {
            Self::User
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Author;

    #[test]
    fn paths_tell_who_wrote_them() {
        let user = ["/home/ada/train.py", "/opt/bin/job.py", "/tmp/ipykernel_7/123.py", "<ipython-input-3-ab>"];
        let python = ["/usr/lib/python3.11/threading.py", "<frozen runpy>", "<string>", "/venv/bin/torchrun"];
        assert_eq!((user.map(Author::of), python.map(Author::of)), ([Author::User; 4], [Author::Python; 4]));
        assert_eq!(Author::of("/venv/lib/python3.12/site-packages/torch/nn/init.py"), Author::Package);
    }
}
