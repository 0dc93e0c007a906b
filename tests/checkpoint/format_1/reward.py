def checksum(completion_ids):
    return [sum(ids) % 11 / 11 for ids in completion_ids]
