"""Renders chats with the chat template, and finds which of the text the assistant writes."""
