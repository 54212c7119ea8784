"""What a sandbox may reach: files, programs and hosts."""
