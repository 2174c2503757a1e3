//! It has no detector: the link inventory keeps each link's neighbor.

crate::signals::detector::detectors! {}
