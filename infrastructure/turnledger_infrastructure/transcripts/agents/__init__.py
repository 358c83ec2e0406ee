"""What the readers of coding agents' files share.

These files reach gigabytes, so a reader first indexes the lines, and makes a message from them only
when it is asked for. Their formats change often, so what cannot be read is reported and passed.
"""
