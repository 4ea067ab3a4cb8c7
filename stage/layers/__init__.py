"""What model families share: attention specs, RoPE, MLPs, experts, exit gates and weights."""
