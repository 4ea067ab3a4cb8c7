"""What the APIs' request bodies share: fields, formats, turns and tools."""
