"""OpenAI's protocol: request bodies, their preprocessing, responses and errors."""
