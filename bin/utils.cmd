@echo off
python "%~dp0utils" %*
