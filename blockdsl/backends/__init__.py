"""Back ends: each turns block UOps into code, and launches it. base.py is their contract."""
