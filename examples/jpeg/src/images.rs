//! The JPEG files to load.

use anyhow::{Result, ensure};
use image::{ImageFormat, Rgb, RgbImage};
use rayon::prelude::*;
use std::path::{Path, PathBuf};

const GENERATED: u64 = 24;

pub struct Images {
    pub folder: PathBuf,
    /// Sorted, and not empty.
    pub files: Vec<PathBuf>,
    _generated: Option<tempfile::TempDir>,
}

impl Images {
    pub fn find(folder: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for entry in walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name() {
            let path = entry?.into_path();
            if path.is_file() && ImageFormat::from_path(&path).ok() == Some(ImageFormat::Jpeg) {
                files.push(path);
            }
        }
        ensure!(!files.is_empty(), "there is no .jpg or .jpeg file in {}", folder.display());
        Ok(Self { folder: folder.into(), files, _generated: None })
    }

    pub fn generate() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        (0..GENERATED).into_par_iter().try_for_each(|number| {
            let mut random = fastrand::Rng::with_seed(number);
            let (width, height, [red, green]) =
                (random.u32(300..900), random.u32(300..700), [(); 2].map(|()| random.u32(1..9)));
            let image =
                RgbImage::from_fn(width, height, |x, y| Rgb([x / red, y / green, x * y / 512].map(|v| v as u8)));
            image.save(folder.path().join(format!("{number}.jpg")))
        })?;
        let found = Self::find(folder.path())?;
        Ok(Self { _generated: Some(folder), ..found })
    }
}
