"""Images, audio and video: from a message's URLs to what a replica gets."""
