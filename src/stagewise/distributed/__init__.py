"""Communication between ranks: process groups, point-to-point messages and failure detection."""
