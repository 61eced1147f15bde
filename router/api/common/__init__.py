"""What several APIs share, with the parts of OpenAI's chat format that others adopt."""
