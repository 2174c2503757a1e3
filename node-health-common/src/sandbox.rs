//! What the sandbox probe sends.
