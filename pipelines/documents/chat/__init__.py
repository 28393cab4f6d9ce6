"""Conversations: messages, chat templates, and where the assistant speaks."""
