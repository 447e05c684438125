"""Where jobs run. An executor turns a list of jobs into results, in any order."""
