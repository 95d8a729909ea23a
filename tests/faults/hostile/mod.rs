//! Peers that hold the key and write nonsense. Whatever they write, an engine must not crash, must
//! give each request one final completion, and must stay of use.

mod cable;
mod frames;
mod scribbler;
mod user;
