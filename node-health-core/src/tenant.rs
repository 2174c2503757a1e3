//! What a tenant may know of the node.
