//! The engine as a whole, in simulated time.

mod grading;
mod history;
mod node;
mod operator;
mod rollback;
mod verdicts;
