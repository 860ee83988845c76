def digits(completion):
    return sum(map(str.isdigit, completion)) / 4
