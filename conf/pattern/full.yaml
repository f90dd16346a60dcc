# Every layer sees every earlier token.
kind: full
