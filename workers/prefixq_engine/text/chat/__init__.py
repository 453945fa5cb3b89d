"""Chat templates, and the parts of a chat: messages, thinking blocks and tool calls."""
