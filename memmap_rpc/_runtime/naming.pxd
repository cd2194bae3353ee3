cpdef str name_of(func, args)
