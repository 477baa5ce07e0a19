"""Earlier versions of the stored formats are handled here, so that their readers know only the current one.

A migration first gives the current view of old data in memory, and writes nothing. That is all that happens
in a read-only folder, or in a command that only reads or is refused. A command that goes on to write to the
folder stores the view once, under the folder's lock. The manifest is replaced last, so after a kill the
folder is either migrated or as it was.
"""
