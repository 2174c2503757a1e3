//! The labels of the pods on this node, for `sandbox.paths`.
