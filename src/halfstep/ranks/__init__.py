"""Work under DDP and FSDP2, and keep the ranks in agreement."""
