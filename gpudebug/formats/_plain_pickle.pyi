def first_problem(data: bytes, max_containers: int, max_depth: int, /) -> tuple[str | None, int]:
    """None, "opcode", "key", "deep", "many", "cut" or "damaged"; and the opcode's offset."""
