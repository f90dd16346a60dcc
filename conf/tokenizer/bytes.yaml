# Each UTF-8 byte is a token.
kind: bytes
