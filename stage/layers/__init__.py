"""What model families share: weight loading, RoPE and exit gates."""
