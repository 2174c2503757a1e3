//! Removes our marks from Nodes.
