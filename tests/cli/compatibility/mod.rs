//! What users have written down and scripts read: files of parameters, and the names in JSON.
//! `tests/wire` does the same for frames.

mod files;
mod json;
