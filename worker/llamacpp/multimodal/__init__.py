"""Images, video and audio, through llama.cpp's mtmd. `senses.py` is the place to start."""
