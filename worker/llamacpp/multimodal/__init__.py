"""Images, video and audio, through llama.cpp's mtmd. `encoder.py` is the place to start."""
