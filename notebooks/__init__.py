"""The course. `gradlab lessons` copies it out."""
