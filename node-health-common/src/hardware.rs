//! What the PCIe, carrier and transmit probes send.
