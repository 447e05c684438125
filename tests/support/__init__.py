"""What the tests share: numbered recordings, the reference scripts, servers and the command line."""
